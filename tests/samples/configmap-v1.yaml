apiVersion: v1
kind: ConfigMap
metadata:
  namespace: kube-system
  name: kubegate
data:
  policy.json: |
    {
    "version": 1,
    "keys": [
      {"name": "ci", "public_key": "-----BEGIN PUBLIC KEY-----\nMCowBQYDK2VwAyEAqstxCPd+n3EYDVDUv+lJhwNh1GtsG2HowfWSNAzuTWc=\n-----END PUBLIC KEY-----\n", "max_lifetime_seconds": 3600, "subject_prefix": "ci-"}
    ],
    "revoked_tickets": [
      {"id": "5f0c1e9a7b3d4c2e8a6f1b0d", "expires_at": 1700003600}
    ],
    "revoked_subjects": [
      {"subject": "operator", "revoked_at": 1700000000}
    ],
    "admitted": [
      {"address": "2001:db8::14", "expires_at": 1700003600, "control_plane": true}
    ]
    }
