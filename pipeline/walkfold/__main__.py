from walkfold.cli import main

main()
