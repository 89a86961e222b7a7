from lit_prefetch.app.cli import main

if __name__ == "__main__":
    main()
