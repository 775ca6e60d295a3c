#!lua flags=allow-oom
-- Reads jobs as find.lua does, and flags the unfinished ones as watched.
--
-- In:  how much to read of each, whether only their ends are awaited, then ids
-- Out: for each of the first ids, the job's parts or nil

local depth, flag = ARGV[1], ARGV[2] == '1' and Flag.AWAITED or Flag.WATCHED

local found, total, flagged = {}, 0, {}
for at = 3, #ARGV do
  local parts, job, size = Reading.job_or_merged(ARGV[at], depth)
  if job and not State.is_final(job.state) and Flag.add(job, flag) then
    flagged[#flagged + 1] = job
  end
  found[at - 2], total = parts, total + size
  if total >= Contract.BATCH_BYTES then break end
end
Records.save(flagged)
return found
