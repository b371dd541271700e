"""`glovebox grant`."""

import argparse


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "let one enclave compute on a sealed table"
    # An abbreviation of --output must never turn into --open.
    parser = subparsers.add_parser("grant", help=summary, description=summary, allow_abbrev=False)
    parser.add_argument("sealed", metavar="SEALED", help="a sealed table")
    parser.add_argument("--key", required=True, help="the owner's key file")
    parser.add_argument("--enclave", required=True, metavar="HOST:PORT", help="where it listens")
    parser.add_argument(
        "--trust-key",
        required=True,
        metavar="FINGERPRINT",
        help="what the enclave printed when it started; get it from someone you trust",
    )
    parser.add_argument(
        "--open",
        action="store_true",
        help="let the host read anything, rows included (default: results leave only sealed)",
    )
    parser.add_argument("-o", "--output", required=True, metavar="GRANT", help="the file to write")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from glovebox.owner import grant

    consequences = grant(
        args.sealed,
        args.key,
        args.output,
        enclave=args.enclave,
        trust_key=args.trust_key,
        open=args.open,
    )
    print(f"Wrote {args.output}. Send it to the host privately.\n{consequences}")
