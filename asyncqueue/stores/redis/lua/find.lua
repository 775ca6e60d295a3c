#!lua flags=no-writes
-- Reads jobs, until the reply is large.
--
-- In:  how much to read of each (see lib/reading.lua), then ids
-- Out: for each of the first ids, the job's parts or nil

local depth, found, total = ARGV[1], {}, 0
for at = 2, #ARGV do
  local parts, _, size = Reading.job_or_merged(ARGV[at], depth)
  found[at - 1], total = parts, total + size
  if total >= Contract.BATCH_BYTES then break end
end
return found
