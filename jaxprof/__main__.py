from jaxprof.cli import main

main()
