"""How the exporter verifies a server."""

import ssl


def client_context(ca_file: str) -> ssl.SSLContext:
    """Checks the chain and the host name as kubectl and Prometheus do, on every version of Python."""
    context = ssl.create_default_context(cafile=ca_file or None)
    # Python 3.13 refuses an authority with no key usage or key identifier, as older EKS and MicroK8s have.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    # The file may hold an intermediate authority, which Python accepts by default only from 3.13.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    return context
