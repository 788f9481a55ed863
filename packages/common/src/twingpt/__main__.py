"""The `twingpt` command, and `python -m twingpt`."""

from twingpt.allocator import restart_with_huge_pages


def start() -> None:
    restart_with_huge_pages()
    from twingpt.cli import main

    main()


if __name__ == "__main__":
    start()
