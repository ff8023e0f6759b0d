"""``python -m shardloss.audit``, which is ``shardloss audit`` in a form that torchrun can start."""

import sys

from shardloss.audit.cli import main

if __name__ == "__main__":
    arguments = sys.argv[1:]
    sys.exit(main(arguments if arguments[:1] == ["audit"] else ["audit", *arguments]))
