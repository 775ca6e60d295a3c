#!lua flags=no-writes
-- Reads jobs whole, until the reply is large.
--
-- In:  ids
-- Out: for each of the first ids, nil or: {its parts, the end of its retention, whether it is its
--      key's running job, its followers, {topic, length...}}

-- A topic takes two commands to find, so it weighs more than its bytes.
local TOPIC_WEIGHT = 1024

local found, total = {}, 0
for i, id in ipairs(ARGV) do
  local parts, job, size = Reading.job(id, 'bodies')
  found[i] = false
  if parts then
    job = job or Records.placeholder(id)
    local key, lengths = Keys.of(job), Journal.lengths(job)
    local followers = Mark.has(job, Mark.FOLLOWED) and redis.call('HGET', K.followers, id) or ''
    local owns_key = key ~= nil and select(2, Keys.holders(key)) == id
    found[i] = {parts, redis.call('ZSCORE', K.expiry, id), owns_key, followers, lengths}
    total = total + size + #followers + #lengths * TOPIC_WEIGHT
  end
  if total >= Contract.BATCH_BYTES then break end
end
return found
