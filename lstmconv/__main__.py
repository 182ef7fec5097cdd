from lstmconv.cli import main

main()
