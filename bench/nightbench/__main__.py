from nightbench.cli.program import main

main()
