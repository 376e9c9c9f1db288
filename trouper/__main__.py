from trouper.runtime.cli import main

main()
