// As python_clients.py, for @kubernetes/client-node. usage: node node_client.cjs VERB...
const { Writable } = require("node:stream");
const k8s = require("@kubernetes/client-node");

const [name, namespace, verbSeconds] = ["web", "default", 60];
const config = new k8s.KubeConfig();
config.loadFromDefault();
const api = config.makeApiClient(k8s.CoreV1Api);

// A stream that resolves with the first text that is written to it.
const firstText = (resolve) => new Writable({ write: (chunk) => resolve(String(chunk).trim()) });

const verbs = {
  list: (resolve) =>
    api.listNamespacedPod({ namespace }).then((pods) => resolve(pods.items.map((pod) => pod.metadata.name))),
  watch: (resolve, reject) =>
    new k8s.Watch(config).watch(
      `/api/v1/namespaces/${namespace}/pods`, {}, (kind) => kind === "ADDED" || resolve(kind), reject),
  logs: (resolve) => new k8s.Log(config).log(namespace, name, "", firstText(resolve), { follow: true }),
  exec: (resolve) =>
    new k8s.Exec(config).exec(namespace, name, "", ["echo", "from exec"], firstText(resolve), null, null, false),
};

async function main() {
  const results = {};
  for (const verb of process.argv.slice(2)) {
    results[verb] = await new Promise((resolve, reject) => {
      setTimeout(reject, verbSeconds * 1000, new Error("timed out"));
      verbs[verb](resolve, reject).catch(reject);
    }).catch((error) => ({ error: `${error?.message} ${error?.cause?.message ?? ""}` }));
  }
  process.stdout.write(`${JSON.stringify(results)}\n`, () => process.exit());
}

main();
