-- Stands in for a QOS, which needs accounting: it refuses a fourth job, and writes down those that it takes.
function slurm_job_submit(job)
    local live = 0
    for _, other in pairs(slurm.jobs) do
        if other.job_state % 256 < 3 then live = live + 1 end
    end
    if live >= 3 then
        slurm.log_user("QOSMaxSubmitJobPerUserLimit")
        return slurm.ESLURM_ACCOUNTING_POLICY
    end
    local file = io.open("/etc/slurm/submitted", "a")
    file:write(string.format("%s|%s|%s|%s|%s|%s|%s\n", job.comment or "", job.partition or "",
        job.tres_per_node or "", job.qos or "", job.features or "", job.reservation or "", job.time_limit))
    file:close()
    return slurm.SUCCESS
end

function slurm_job_modify()
    return slurm.SUCCESS
end
