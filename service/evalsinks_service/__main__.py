from evalsinks_service.cli import main

if __name__ == "__main__":  # A child process that decodes large bodies imports this module too.
    main()
