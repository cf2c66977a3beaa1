"""`python -m rainbow_padding`, which is also what `accelerate launch -m rainbow_padding` runs."""

from rainbow_padding.cli import main

if __name__ == "__main__":
    main()
