#!lua flags=allow-oom
-- Replaces jobs with endings that carry them to another queue.
--
-- In:  for each: id, the state, attempts and time of enqueue that it must have, and the follower
-- Out: for each, whether it was handed over

local applied, jobs, endings, met = {}, {}, {}, {}
for at = 1, #ARGV, 5 do
  local id, state, attempts, enqueued_at, follower = unpack(ARGV, at, at + 4)
  local job = not met[id] and Records.load(id)
  local fits = job and job.state == state and state ~= State.ACTIVE and job.attempts == attempts
    and Records.describe(job) == enqueued_at
  if fits then
    met[id], jobs[#jobs + 1] = true, job
    endings[#endings + 1] = Outbox.ending(follower, id, 'moved')
  end
  applied[#applied + 1] = fits or false
end
Outbox.post(endings)
Erase.on_request(jobs)
Signals.send()
return applied
