"""It imports nothing, so that suites without the library can use it."""

# The broker's flag for each file of `allot init`.
KEYS = {
    "tls-cert": "broker.crt",
    "tls-key": "broker.key",
    "tls-ca": "ca.crt",
    "client-ca": "ca.crt",
    "client-ca-key": "ca.key",
    "credentials": "credentials.toml",
}
