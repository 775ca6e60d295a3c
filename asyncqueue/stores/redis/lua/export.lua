#!lua flags=no-writes
-- Reads jobs whole, until the reply is large.
--
-- In:  ids
-- Out: for each of the first ids, nil or: {its parts, the end of its retention, its callbacks,
--      {topic, length...}}

-- A topic takes two commands to find, so it weighs more than its bytes.
local TOPIC_WEIGHT = 2048

local function keep_until(job)
  local keep = Lines.is_blocking(job) and tonumber(job.place.keep)
  if keep then return Util.text(Records.finished_at(job) + keep) end
  return redis.call('ZSCORE', K.expiry, job.id)
end

local found, total = {}, 0
for i, id in ipairs(ARGV) do
  local parts, job, size = Reading.job(id, 'bodies')
  found[i] = false
  if parts then
    job = job or Records.placeholder(id)
    local callbacks, lengths = Details.get(job, Flag.CALLBACKS) or '', {}
    for _, topic in ipairs(Journal.topics(Journal.open(job))) do
      Util.append_pair(lengths, topic.name, topic.total)
      size = size + TOPIC_WEIGHT
    end
    found[i] = {parts, keep_until(job), callbacks, lengths}
    total = total + size + #callbacks
  end
  if total >= Contract.BATCH_BYTES then break end
end
return found
