"""Where the command starts."""

from jaxprof.own_imports import put_standard_library_first


def main() -> None:
    put_standard_library_first()
    from jaxprof import cli

    cli.main()


if __name__ == "__main__":
    main()
