#!lua flags=allow-oom
-- Deletes jobs that outlived their retention, and stale bookkeeping. Cancels jobs that expired.
--
-- In:  the most jobs to delete
-- Out: how many jobs it deleted, whether sweep.lua has more to do, whether a move is under way

local ids, jobs = Index.due(K.expiry, ARGV[1]), {}
for i, record in ipairs(Records.read(ids)) do
  local job = Records.parse(ids[i], record)
  if not job or State.is_final(job.state) then
    jobs[#jobs + 1] = job or Records.placeholder(ids[i])
  else -- its record was lost, and the id now belongs to a pending job
    redis.call('ZREM', K.expiry, ids[i])
  end
end
Erase.jobs(jobs)
Expiry.cancel_due()
Notifications.send()
return {#jobs, Upkeep.sweep(), redis.call('EXISTS', K.moves)}
