for job in pipeline.jobs_of("fetch"):

    rule:
        """Download a model from the Hub."""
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
            "exec {params.python:q} -m fairl_steps.fetch {params.spec:q} --receipt {output:q} >> {params.log:q} 2>&1"


for job in pipeline.jobs_of("prepare"):

    rule:
        """Read a dataset or an evaluation's questions, and split it."""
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
            "exec {params.python:q} -m fairl_steps.prepare {params.spec:q} --receipt {output:q} >> {params.log:q} 2>&1"


for job in pipeline.jobs_of("preflight"):

    rule:
        """Check the pending stages and tasks on their real rows, before any asks for a GPU."""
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
            "exec {params.python:q} -m fairl_steps.preflight {params.spec:q} --receipt {output:q} >> {params.log:q} 2>&1"


for job in pipeline.jobs_of("adopt"):

    rule:
        """Check somebody else's adapter against its base, and store it."""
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
            "exec {params.python:q} -m fairl_steps.adopt {params.spec:q} --receipt {output:q} >> {params.log:q} 2>&1"
