"""List, watch, logs and exec by one Python client, each written as that client's manual has it.

usage: python python_clients.py CLIENT VERB...
Prints a JSON object with each verb's result, or its error. The pod `web` must keep changing.
"""

import asyncio
import inspect
import json
import signal
import sys

POD, NAMESPACE, COMMAND = "web", "default", ["echo", "from exec"]
VERB_SECONDS = 60
_OUTPUT = {"stdout": True, "stderr": True, "stdin": False, "tty": False}


class Official:
    def __init__(self):
        from kubernetes import client, config

        config.load_kube_config()
        self.api = client.CoreV1Api()

    def list(self):
        return [pod.metadata.name for pod in self.api.list_namespaced_pod(NAMESPACE).items]

    def watch(self):
        from kubernetes.watch import Watch

        events = Watch().stream(self.api.list_namespaced_pod, NAMESPACE)
        return next(event["type"] for event in events if event["type"] != "ADDED")

    def logs(self):
        return self.api.read_namespaced_pod_log(POD, NAMESPACE)

    def exec(self):
        from kubernetes.stream import stream

        call = self.api.connect_get_namespaced_pod_exec
        return stream(call, POD, NAMESPACE, command=COMMAND, **_OUTPUT)


class Asyncio:
    async def _call(self, use, *, websocket=False):
        from kubernetes_asyncio import client, config, stream

        await config.load_kube_config()
        async with (stream.WsApiClient if websocket else client.ApiClient)() as connection:
            return await use(client.CoreV1Api(connection))

    async def list(self):
        pods = await self._call(lambda api: api.list_namespaced_pod(NAMESPACE))
        return [pod.metadata.name for pod in pods.items]

    async def watch(self):
        from kubernetes_asyncio.watch import Watch

        async def first_change(api):
            async with Watch().stream(api.list_namespaced_pod, NAMESPACE) as events:
                return await anext(e["type"] async for e in events if e["type"] != "ADDED")

        return await self._call(first_change)

    async def logs(self):
        return await self._call(lambda api: api.read_namespaced_pod_log(POD, NAMESPACE))

    async def exec(self):
        def run(api):
            return api.connect_get_namespaced_pod_exec(POD, NAMESPACE, command=COMMAND, **_OUTPUT)

        return await self._call(run, websocket=True)


class Kr8s:
    def __init__(self):
        import kr8s.objects

        self.kr8s = kr8s

    def list(self):
        return [pod.name for pod in self.kr8s.get("pods", namespace=NAMESPACE)]

    def watch(self):
        events = self.kr8s.watch("pods", namespace=NAMESPACE)
        return next(kind for kind, _ in events if kind != "ADDED")

    def logs(self):
        return "\n".join(self.kr8s.objects.Pod.get(POD, namespace=NAMESPACE).logs())

    def exec(self):
        return self.kr8s.objects.Pod.get(POD, namespace=NAMESPACE).exec(COMMAND).stdout.decode()


class Lightkube:
    def __init__(self):
        from lightkube import Client
        from lightkube.resources.core_v1 import Pod

        self.client, self.kind = Client(), Pod

    def list(self):
        return [pod.metadata.name for pod in self.client.list(self.kind, namespace=NAMESPACE)]

    def watch(self):
        events = self.client.watch(self.kind, namespace=NAMESPACE)
        return next(kind for kind, _ in events if kind != "ADDED")

    def logs(self):
        return "".join(self.client.log(POD, namespace=NAMESPACE))

    def exec(self):
        return self.client.exec(POD, namespace=NAMESPACE, command=COMMAND, stdout=True).stdout


CLIENTS = {
    "kubernetes": Official,
    "kubernetes_asyncio": Asyncio,
    "kr8s": Kr8s,
    "lightkube": Lightkube,
}


def attempt(client, verb):
    signal.alarm(VERB_SECONDS)
    try:
        result = getattr(client(), verb)()
        result = asyncio.run(result) if inspect.iscoroutine(result) else result
    except (Exception, KeyboardInterrupt) as error:
        return {"error": f"{type(error).__name__}: {error}"}
    finally:
        signal.alarm(0)
    return result.strip() if isinstance(result, str) else result


if __name__ == "__main__":
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    print(json.dumps({verb: attempt(CLIENTS[sys.argv[1]], verb) for verb in sys.argv[2:]}))
