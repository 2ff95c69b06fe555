from fieldwise.cli.app import main

main()
