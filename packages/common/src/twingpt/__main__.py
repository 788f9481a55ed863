from twingpt.cli import main

main()
