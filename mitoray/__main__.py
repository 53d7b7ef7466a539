from mitoray.cli.main import main

main()
