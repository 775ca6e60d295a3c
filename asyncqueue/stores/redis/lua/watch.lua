#!lua flags=allow-oom
-- Reads jobs as find.lua does, and marks the unfinished ones as watched.
--
-- In:  how much to read of each, whether only their ends are awaited, then ids
-- Out: for each of the first ids, the job's parts or nil

local depth, mark = ARGV[1], ARGV[2] == '1' and Mark.AWAITED or Mark.WATCHED

local found, total, marked = {}, 0, {}
for at = 3, #ARGV do
  local parts, job, size = Reading.job_or_absorber(ARGV[at], depth)
  if job and not queue.shared and not State.is_final(job.state) and Mark.add(job, mark) then
    marked[#marked + 1] = job
  end
  found[at - 2], total = parts, total + size
  if total >= Contract.BATCH_BYTES then break end
end
Records.save(marked)
return found
