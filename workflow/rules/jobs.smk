# One rule for each job, under the name that the config gives it.
for job in plan.jobs:

    rule:
        name:
            job.name
        input:
            job.needs,
        output:
            job.receipt,
        retries: job.retries
        localrule: job.local
        threads: job.threads
        resources:
            **job.resources,
        params:
            python=plan.python,
            step=job.step,
            spec=job.spec_file,
            # Not `log:`, which Snakemake would delete before each attempt.
            log=job.log,
        shell:
            # Without `exec` the shell dies of SIGTERM, and the job is killed before it has saved.
            "exec {params.python:q} -m fairl_steps.{params.step} {params.spec:q} --receipt {output:q}"
            " >> {params.log:q} 2>&1"
