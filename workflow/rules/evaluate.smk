for job in pipeline.jobs_of("evaluate"):

    rule:
        """Score a model on a task."""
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
            **job.params,
        shell:
            "exec {params.python:q} -m fairl_steps.evaluate {params.spec:q} --receipt {output:q} >> {params.log:q} 2>&1"


for job in pipeline.jobs_of("overlap"):

    rule:
        """Look for an evaluation's questions in the training data."""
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
            **job.params,
        shell:
            "exec {params.python:q} -m fairl_steps.overlap {params.spec:q} --receipt {output:q} >> {params.log:q} 2>&1"
