for job in pipeline.jobs_of("teach"):

    rule:
        """Store a teacher's likeliest tokens, for its students."""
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
            "exec {params.python:q} -m fairl_steps.teach {params.spec:q} --receipt {output:q} >> {params.log:q} 2>&1"


for job in pipeline.jobs_of("train"):

    rule:
        """Train a stage, resuming from its last checkpoint."""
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
            "exec {params.python:q} -m fairl_steps.train {params.spec:q} --receipt {output:q} >> {params.log:q} 2>&1"


for job in pipeline.jobs_of("choose"):

    rule:
        """Pick the stage that validated best."""
        name:
            job.name
        input:
            job.needs,
        output:
            job.receipt,
        retries: job.retries
        localrule: True
        params:
            **job.params,
        shell:
            "exec {params.python:q} -m fairl_steps.choose {params.spec:q} --receipt {output:q} >> {params.log:q} 2>&1"
