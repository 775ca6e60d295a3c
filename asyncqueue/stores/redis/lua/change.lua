#!lua flags=allow-oom
-- Cancels, retries or deletes jobs. A record says where its job is indexed, so nothing is searched.
--
-- In:  action, the only state to act on (or empty), retention (or empty), then ids
-- Out: how many jobs changed

--#include erase
--#include finished
--#include locks
--#include signals

local action, only, keep, ids = ARGV[1], ARGV[2], ARGV[3], {unpack(ARGV, 4)}

local FITS = {
  cancel = {[WAITING] = true, [SCHEDULED] = true, [ACTIVE] = true},
  retry = {[FAILED] = true, [CANCELLED] = true, [SCHEDULED] = true},
}

local function unlist(job)
  if job.state == WAITING then
    redis.call('ZREM', K.waiting, waiting_entry(job))
    if not peek(job.lane, 1)[1] then redis.call('ZREM', K.lanes, job.lane) end
  elseif job.state == SCHEDULED then
    redis.call('ZREM', K.scheduled, job.position .. job.id)
  elseif job.state == ACTIVE then
    tell(string.match(job.holder, '^[^:]*'), 'revoked')
    unlock({job})
  elseif action == 'retry' then
    redis.call('ZREM', FINISHED[job.state], job.id)
    redis.call('ZREM', K.expiry, job.id)
    redis.call('HDEL', K.progress, job.id)
    job.attempts, job.started_at, job.finished_at, job.note = '0', '', '', ''
  end
  job.holder = ''
end

local records, jobs, changed, seen, freed = records_of(ids), {}, {}, {}, false
for i, id in ipairs(ids) do
  local job = not seen[id] and parse(id, records[i])
  if job then
    if (only == '' or job.state == only) and (action == 'delete' or FITS[action][job.state]) then
      freed = freed or job.state == ACTIVE
      unlist(job)
      jobs[#jobs + 1], changed[#changed + 1] = job, id
    end
  elseif action == 'delete' and not seen[id] then
    -- No readable record: whatever is left of the job goes.
    local listed = FINISHED[only] and redis.call('ZSCORE', FINISHED[only], id)
    if records[i] or listed then changed[#changed + 1] = id end
  end
  seen[id] = true
end

if action == 'delete' then
  erase(changed)
elseif action == 'cancel' then
  for _, job in ipairs(jobs) do job.keep = keep end
  finish(jobs, CANCELLED)
else
  for _, job in ipairs(jobs) do job.ready_at = NOW end
  line_up(jobs)
end
announce(changed)
if freed or (action == 'retry' and jobs[1]) then wake_one() end
return #changed
