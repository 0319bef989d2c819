from feedline_server.cli import main

main()
