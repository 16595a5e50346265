from blindsum.cli.main import main

main()
