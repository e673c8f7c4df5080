from layerdiff.cli import main

main()
