from fairl_steps.core.runtime.entry import main

main()
