from onnxray.cli.main import main

main()
