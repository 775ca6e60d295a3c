#!lua flags=no-writes
-- Reads pages of journals. Once the reply is large, the pages that are left have no entries.
--
-- In:  job, topic, how many entries to skip, job...
-- Out: now, and for each read: {the topic's length, {entry}}

-- An entry counts as at least this many bytes, which bounds the commands of one script.
local LEAST_SIZE = 1024

local pages, total = {}, 0
for at = 1, #ARGV, 3 do
  local id, name, start = ARGV[at], ARGV[at + 1], tonumber(ARGV[at + 2])
  local topic, entries = Journal.topic(redis.call('HGET', K.journals, id), name), {}
  for index = start, math.min(start + Contract.BATCH, topic.length) - 1 do
    if total >= Contract.BATCH_BYTES then break end
    local entry = Journal.entry(topic, index)
    entries[#entries + 1], total = entry, total + math.max(#entry, LEAST_SIZE)
  end
  pages[#pages + 1] = {topic.length, entries}
end
return {now, pages}
