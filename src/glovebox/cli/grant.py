"""`glovebox grant`."""

import argparse

from glovebox.cli.trust import add_trust_options, trust_options


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "let one enclave, or a pool, compute on a sealed table"
    # An abbreviation of --output must never turn into --open.
    parser = subparsers.add_parser("grant", help=summary, description=summary, allow_abbrev=False)
    parser.add_argument("sealed", metavar="SEALED", help="a sealed table")
    parser.add_argument("--key", required=True, help="the owner's key file")
    target = parser.add_mutually_exclusive_group(required=True)
    target.add_argument("--enclave", metavar="HOST:PORT", help="where it listens")
    target.add_argument(
        "--roster",
        metavar="FILE",
        help="the host's list of a pool's enclaves; each is checked, and they split any budget",
    )
    add_trust_options(parser)
    group = parser.add_argument_group(
        "what the host may read", "By default, nothing: results leave only sealed to you."
    )
    policy = group.add_mutually_exclusive_group()
    policy.add_argument(
        "--reveal-bytes",
        type=int,
        default=0,
        metavar="N",
        help="N bytes in all; the host chooses them, so they may be raw data",
    )
    policy.add_argument("--open", action="store_true", help="anything, rows included")
    group.add_argument(
        "--epsilon",
        type=float,
        metavar="E",
        help="statistics, synthetic rows and models with differential privacy, up to E in all; "
        "smaller is safer",
    )
    group.add_argument(
        "--delta", type=float, metavar="D", help="goes with --epsilon; far below 1 / the row count"
    )
    group.add_argument(
        "--person",
        metavar="COLUMN",
        help="let --epsilon protect persons, not rows: the column that says whose a row is",
    )
    group.add_argument(
        "--max-rows",
        type=int,
        metavar="N",
        help="goes with --person: at most N rows of each count, and statistics get N times the "
        "noise",
    )
    group.add_argument(
        "--void-guarantee",
        action="store_true",
        help="let a table have both --epsilon and --reveal-bytes, and so no privacy guarantee; "
        "the bytes of tables sealed --like it count too",
    )
    group.add_argument(
        "--allow-timing",
        action="store_true",
        help="use the fastest kernels; a host that times them can read the table",
    )
    group.add_argument(
        "--again", action="store_true", help="add a budget to those that this table has had"
    )
    parser.add_argument(
        "--worker",
        action="append",
        default=[],
        metavar="FINGERPRINT",
        help="a worker that may multiply random shares of the table; repeat it for two or more. "
        "Any two of them together could read the table",
    )
    parser.add_argument("-o", "--output", required=True, metavar="GRANT", help="the file to write")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from glovebox.owner import grant
    from glovebox.owner.paths import refuse_overwriting

    refuse_overwriting(args.output, args.token_file, args.collateral)
    summary = grant(
        args.sealed,
        args.key,
        args.output,
        enclave=args.enclave,
        roster=args.roster,
        open=args.open,
        reveal_bytes=args.reveal_bytes,
        epsilon=args.epsilon,
        delta=args.delta,
        person=args.person,
        max_rows=args.max_rows,
        void_guarantee=args.void_guarantee,
        again=args.again,
        workers=args.worker,
        allow_timing=args.allow_timing,
        **trust_options(args),
    )
    print(f"Wrote {args.output}. Send it to the host privately.\n{summary}")
