"""`python -m v2gcli`, which is also how torchrun starts v2g."""

from v2gcli.cli.main import main

if __name__ == "__main__":
    main()
