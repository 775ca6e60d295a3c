-- Journals. All of a queue's share the same few keys, since a script must be given its keys.
--
--   K.journals   a job's id -> its journal's number
--   K.topics     number NUL topic -> length NUL the last entry's time NUL
--   K.entries    number NUL topic NUL index -> time NUL the entry's id NUL data
--   K.entry_ids  number NUL topic NUL the entry's id NUL index, all with score 0
--   K.discarded  the numbers of journals whose jobs are gone
--
-- Entries are filed under a number that is never used again, and not under the job's id. So a
-- journal of any size is gone in one step, and its room is reclaimed a batch at a time.

local SWEEP_BATCH = 1000

function Journal.number(job)
  return Mark.has(job, Mark.JOURNAL) and redis.call('HGET', K.journals, job.id)
end

-- Gives a job a journal, and returns its number.
function Journal.create(job)
  local number = Util.text(Lanes.reserve(1) + 1)
  redis.call('HSET', K.journals, job.id, number)
  Mark.add(job, Mark.JOURNAL)
  Records.save({job})
  return number
end

-- Returns a topic's `path` (the start of its entries' names), `length` and `last_at`.
function Journal.topic(number, name)
  if not number then return {length = 0, last_at = 0} end
  local path = number .. '\0' .. name
  local length, last_at = struct.unpack('ss', redis.call('HGET', K.topics, path) or '0\0' .. '0\0')
  return {path = path, length = tonumber(length), last_at = tonumber(last_at)}
end

function Journal.has_entry(topic, id)
  return topic.length > 0 and Index.under(K.entry_ids, topic.path .. '\0' .. id, '1')[1] ~= nil
end

function Journal.append(topic, id, data, at)
  local index = Util.text(topic.length)
  topic.length, topic.last_at = topic.length + 1, math.max(topic.last_at, at)
  local time = Util.text(topic.last_at)
  redis.call('HSET', K.entries, topic.path .. '\0' .. index, time .. '\0' .. id .. '\0' .. data)
  redis.call('ZADD', K.entry_ids, '0', topic.path .. '\0' .. id .. '\0' .. index)
  redis.call('HSET', K.topics, topic.path, Util.text(topic.length) .. '\0' .. time .. '\0')
end

function Journal.entry(topic, index)
  return redis.call('HGET', K.entries, topic.path .. '\0' .. Util.text(index))
end

-- Returns topic, length, topic... for the whole of a job's journal.
function Journal.lengths(job)
  local number, lengths, name = Journal.number(job), {}, nil
  while number do
    local from = '[' .. number .. '\0' .. (name and name .. '\1' or '')
    local member = redis.call(
      'ZRANGEBYLEX', K.entry_ids, from, '(' .. number .. '\1', 'LIMIT', '0', '1')[1]
    if not member then break end
    name = select(2, struct.unpack('ss', member))
    Util.append_pair(lengths, name, Journal.topic(number, name).length)
  end
  return lengths
end

-- Reclaims the room of a batch of discarded entries. Returns whether there may be more.
function Journal.sweep()
  local room = SWEEP_BATCH
  for _, number in ipairs(redis.call('ZRANGE', K.discarded, 0, Contract.BATCH - 1)) do
    local members = Index.under(K.entry_ids, number, room)
    local entries, topics = {}, {}
    for i, member in ipairs(members) do
      local _, name, _, index_at = struct.unpack('sss', member)
      local path = number .. '\0' .. name
      entries[i] = path .. '\0' .. string.sub(member, index_at)
      if path ~= topics[#topics] then topics[#topics + 1] = path end
    end
    Util.bulk('HDEL', K.entries, entries)
    Util.bulk('HDEL', K.topics, topics)
    Util.bulk('ZREM', K.entry_ids, members)
    room = room - #members
    if room == 0 then return true end
    redis.call('ZREM', K.discarded, number)
  end
  return redis.call('EXISTS', K.discarded) == 1
end

function Journal.discard(jobs)
  for _, job in ipairs(jobs) do
    local number = Journal.number(job)
    if number then
      redis.call('HDEL', K.journals, job.id)
      redis.call('ZADD', K.discarded, '0', number)
    end
  end
end
