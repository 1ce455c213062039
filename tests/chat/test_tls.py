"""Each service trusts the certificates in SSL_CERT_FILE, as a TLS proxy requires."""

import asyncio
import ssl
import subprocess

import pytest

from teamlog.infra.chat.service import RequestRejectedError
from tests.chat.servers import SERVERS
from tests.chat.test_services import SERVICES


@pytest.mark.parametrize("service_name", SERVICES)
def test_ssl_cert_file_is_trusted(service_name, root, monkeypatch):
    certificate = root / "certificate.pem"
    key = root / "key.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test"
    extension = "-addext subjectAltName=IP:127.0.0.1"
    argv = [*request.split(), *extension.split(), "-out", certificate, "-keyout", key]
    subprocess.run(argv, check=True, capture_output=True)
    server = SERVERS[service_name]()
    server.scheme += "s"
    server.tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.tls_context.load_cert_chain(certificate, key)
    with server:
        monkeypatch.delenv("SSL_CERT_FILE", raising=False)
        with pytest.raises(RequestRejectedError, match="CERTIFICATE_VERIFY_FAILED"):
            asyncio.run(
                SERVICES[service_name](server.bot_id, server.secret, server.url).check_credentials()
            )
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        asyncio.run(
            SERVICES[service_name](server.bot_id, server.secret, server.url).check_credentials()
        )
