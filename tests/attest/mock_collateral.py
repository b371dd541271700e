"""A collateral service (PCCS) on loopback, and a made-up quote that it can answer for."""

import contextlib
import http.server
import json
import struct
import threading
from urllib.parse import quote, urlsplit

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding
from mock_hardware import certify, new_key

MADE_UP = {
    **dict.fromkeys(
        ["pck_crl", "root_ca_crl", "tcb_info_signature", "qe_identity_signature"], "ab"
    ),
    **{f"{part}_issuer_chain": f"{part}\n" for part in ("pck_crl", "tcb_info", "qe_identity")},
    "tcb_info": '{"id":"SGX"}',
    "qe_identity": '{"id":"QE"}',
}


def made_up_quote():
    """An SGX quote that nobody signed, whose certificate names a type of platform (FMSPC)."""
    fmspc = bytes.fromhex("3016 3014 060a2a864886f84d010d0104 0406 00906ed50000")
    extension = x509.UnrecognizedExtension(x509.ObjectIdentifier("1.2.840.113741.1.13.1"), fmspc)
    pem = certify("platform", key := new_key(), "root", key, [extension]).public_bytes(Encoding.PEM)
    signatures = bytes(64 + 64 + 384 + 64) + struct.pack("<HHI", 0, 5, len(pem)) + pem
    return struct.pack("<HH428xI", 3, 2, len(signatures)) + signatures


@contextlib.contextmanager
def service(collateral):
    """Gives its URL and the paths that it is asked for. Under /silent it never answers."""
    asked, ended = [], threading.Event()

    def signed(name, part):
        signature = json.dumps(collateral[f"{part}_signature"])
        return f'{{"{name}":{collateral[part]},"signature":{signature}}}'.encode()

    bodies = {
        "pckcrl": bytes.fromhex(collateral["pck_crl"]),
        "rootcacrl": collateral["root_ca_crl"].encode(),
        "tcb": signed("tcbInfo", "tcb_info"),
        "identity": signed("enclaveIdentity", "qe_identity"),
    }
    chains = {"PCK-CRL": "pck_crl", "TCB-Info": "tcb_info", "Enclave-Identity": "qe_identity"}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            if self.path.startswith("/silent"):
                ended.wait()
            elif self.path.startswith("/absent"):
                self.send_error(404)
            else:
                self.send_response(200)
                for name, part in chains.items():
                    chain = quote(collateral[f"{part}_issuer_chain"])
                    self.send_header(f"SGX-{name}-Issuer-Chain", chain)
                self.end_headers()
                self.wfile.write(bodies[urlsplit(self.path).path.rpartition("/")[2]])

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", asked
        finally:
            ended.set()
            server.shutdown()
