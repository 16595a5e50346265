from blindsum_cli.main import main

main()
