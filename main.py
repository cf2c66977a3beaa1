"""Entry point: `python main.py COMMAND`, or `accelerate launch main.py COMMAND`."""

from rainbow_padding.cli import main

if __name__ == "__main__":
    main()
