"""Reading the certificates' files."""

import ssl

from evalsinks.destinations.otel.hints import OTelHint, failure
from evalsinks.destinations.otel.settings import TlsFiles


def context_for(files: TlsFiles, protocol: str) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=files.certificate)
        if files.client_certificate:
            # Without a password, OpenSSL would ask the terminal for one.
            context.load_cert_chain(files.client_certificate, files.client_key, password="")
    except OSError:
        pass
    else:
        context.set_alpn_protocols([protocol])
        return context
    raise failure(OTelHint.TLS_FILES)
