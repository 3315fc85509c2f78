"""``python -m trtgraft``."""

from trtgraft.cli import main

if __name__ == "__main__":
    main()
