for job in pipeline.jobs_of("doctor"):

    rule:
        """Try the cluster, for `fairl doctor`."""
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
            "exec {params.python:q} -m fairl_steps.doctor {params.spec:q} --receipt {output:q} >> {params.log:q} 2>&1"
