"""The ticket keys of a fault run."""

import itertools

from tests.lab.control_plane import ADMIN_CONF


class Keyring:
    """Rotates the key that signs tickets, and holds a current ticket and a retired one."""

    def __init__(self, lab):
        self._lab = lab
        self._numbers = itertools.count()
        self._key, self.ticket = self._new_key()
        self._untrusted = self.retired_ticket = self._new_key()[1]
        self._edit("trust", self._key, lab.cluster.cp_names[-1])

    def rotate(self, on):
        """Trust a new key, move the ticket holder to it, and withdraw the old one."""
        old_key, old_ticket = self._key, self.ticket
        self._key, ticket = self._new_key()
        self._edit("trust", self._key, on)
        self.ticket = ticket
        self._edit("untrust", old_key, on)
        self._untrusted = old_ticket

    def expect_withdrawal(self):
        """From now on the outsider tries the old key's ticket, which every gate must refuse."""
        self.retired_ticket = self._untrusted

    def _new_key(self):
        key = self._lab.cluster.dir / f"chaos-key-{next(self._numbers)}"
        self._lab.kubegate("ticket", "keygen", key)
        issue = ("ticket", "issue", f"--key={key}", "--subject=chaos", "--ttl=7d")
        return key, self._lab.kubegate(*issue).strip()

    def _edit(self, verb, key, on):
        self._lab.kubegate("ticket", verb, f"{key}.pub", f"--kubeconfig={ADMIN_CONF}", on=on)
