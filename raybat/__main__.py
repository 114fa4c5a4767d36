from raybat.cli import main

main()
