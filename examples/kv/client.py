#!/usr/bin/env python3
"""A client of the key-value service: `client.py ADDRESSES put KEY VALUE`, or `get KEY`."""

import argparse
import os
import sys

import neap

CLIENT_PORT = 4000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("addresses", help="of servers, with commas between them")
    parser.add_argument("--timeout", type=float, default=10, help="in seconds")
    verbs = parser.add_subparsers(dest="verb", required=True)
    put, get = verbs.add_parser("put"), verbs.add_parser("get")
    for verb in put, get:
        verb.add_argument("key")
    put.add_argument("value")
    get.set_defaults(value="")
    args = parser.parse_args()

    try:
        with neap.Node() as node, node.service(args.addresses, CLIENT_PORT) as store:
            reply = store.call(
                os.fsencode(args.value),
                header=os.fsencode(f"{args.verb} {args.key}"),
                timeout=args.timeout,
                # A put that ran twice could undo someone else's in between.
                repeatable=args.verb == "get",
            )
    except neap.OutcomeUnknownError as error:
        sys.exit(f"the {args.verb} may have run: {error}")
    except (neap.Error, ValueError) as error:
        sys.exit(f"the {args.verb} failed: {error}")
    if args.verb == "get":
        sys.stdout.buffer.write(reply.payload + b"\n")


if __name__ == "__main__":
    main()
