from evals_project.cli.app import main

main()
