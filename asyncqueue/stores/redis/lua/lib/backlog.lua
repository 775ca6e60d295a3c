-- Jobs that are waiting or scheduled, for callers that needn't know which.

function Backlog.add(jobs)
  local ready, later = {}, {}
  for _, job in ipairs(jobs) do
    local due = job.ready_at == '' or tonumber(job.ready_at) <= now
    if USES.lines and job.flags ~= '' and Flag.has(job, Flag.BEHIND) then due = false end
    table.insert(due and ready or later, job)
  end
  Lanes.push(ready)
  Scheduled.add(later)
end

function Backlog.remove(jobs)
  local waiting, scheduled = {}, {}
  for _, job in ipairs(jobs) do
    table.insert(job.state == State.WAITING and waiting or scheduled, job)
  end
  Lanes.remove(waiting)
  Scheduled.remove(scheduled)
end
