from fairl_steps.jobs.entry import main

main()
