from foolscope.cli import main

main()
