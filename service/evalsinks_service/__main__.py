from evalsinks_service.cli import main

main()
